"""ExpertNet's Expert: from the Amateur's logits and a given label to the logits of the true label."""

import torch
from torch import nn

from fastnoisy.kernels.expert import expert_layer
from fastnoisy.models.bayes_expert import BayesExpert


class Expert(BayesExpert):
    """The paper's four-layer MLP, added to Bayes' rule: log P(true | image) + log T[true, given].

    The last layer starts at zero. So the Expert is useful from the first step, and learns what the rule misses.
    """

    def __init__(self, classes: int, width: int, backend: str) -> None:
        super().__init__(classes, "log_likelihood")
        self.backend = backend
        self.first = nn.Linear(2 * classes, width)
        last = nn.Linear(width, classes)
        hidden = [module for _ in range(2) for module in (nn.LeakyReLU(), nn.Linear(width, width))]
        self.rest = nn.Sequential(*hidden, nn.LeakyReLU(), last)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def forward(self, logits: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        correction = self.rest(expert_layer(logits, given, self.first, self.backend))
        return correction + logits + self.evidence_of(given)
