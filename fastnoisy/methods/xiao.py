"""The noise-type model (Xiao et al., CVPR 2015), fitted by EM in each step.

One head predicts the class, and one whether the label has no noise, random noise or confusing noise. Both are trained
on their posterior given the labels. The paper has a network for each; here they share the backbone.
"""

import torch

from fastnoisy.loading.batches import Batch, Stream
from fastnoisy.methods.base import Method, Services, Stage, Tensors, cross_entropy, one_hot, unbiased
from fastnoisy.methods.clean_stream import clean_weight, with_clean_weight
from fastnoisy.methods.confusion import check_pairs, estimate_confusion
from fastnoisy.models.backbone import Backbone
from fastnoisy.models.bayes_expert import BayesExpert
from fastnoisy.models.classifier import Classifier, Head
from fastnoisy.shards.format import ABSENT
from fastnoisy.shards.labels import Labels

_WARM_UP = 0.2
"""The share of the run that trains on the given labels before EM starts. It replaces the paper's pretraining."""


class ClassAndNoise(Classifier):
    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        self.noise_type = Head(backbone.features, 3)  # no noise, random noise, confusing noise

    def forward(self, batch: Batch) -> Tensors:
        features = self.backbone(batch.images)
        return self.head(features), self.noise_type(features)


class Xiao(Method):
    uses_verified = True
    replayable = True

    def build_module(self, backbone: Backbone) -> ClassAndNoise:
        return ClassAndNoise(backbone, self.classes)

    @classmethod
    def check(cls, labels: Labels, classes: int) -> None:
        check_pairs("xiao", labels)

    def prepare(self, labels: Labels, services: Services) -> None:
        self.ids, self.clean_ids = labels.with_any(), self.clean_set(labels)
        self.clean_weight = clean_weight(labels, len(self.clean_ids), len(self.ids), self.classes)
        self.is_random = torch.tensor(unbiased(labels).verified != ABSENT, device=services.device)
        self.given, self.true = (
            torch.tensor(x, device=services.device).long() for x in (labels.given, labels.verified)
        )
        self.confusing = BayesExpert(self.classes).to(services.device)
        self.confusing.assign(estimate_confusion(labels, self.classes).without_diagonal().normalised())
        self.is_warm = torch.zeros((), dtype=torch.bool, device=services.device)

    def start_epoch(self, epoch: int, stage: Stage) -> list[Stream]:
        main = self.main_stream(self.ids)
        # The verified samples get a stream of their own, unless they are half of the data already.
        if 0 < 2 * len(self.clean_ids) < len(self.ids):
            return [main, self.second_stream(self.clean_ids, main, self.clean_weight)]
        return [main]

    def start_step(self, progress: float) -> None:
        self.is_warm.fill_(progress >= _WARM_UP)

    def before(self, batch: Batch) -> Batch:
        return with_clean_weight(batch, self.clean_weight)

    def between(self, outputs: Tensors, batch: Batch) -> Tensors:
        """The E step: P(class, type | image, labels) is proportional to P(given | class, type) P(class) P(type)."""
        given, true = self.given[batch.ids], self.true[batch.ids]
        same = one_hot(given.clamp(min=0), self.classes)
        confusing = self.confusing.evidence_of(given).exp()
        likelihood = torch.stack([same, (1 - same) / (self.classes - 1), confusing], 2)
        likelihood = torch.where((given != ABSENT)[:, None, None], likelihood, 1)
        known = one_hot(true, self.classes)
        classes = torch.where(self.is_warm, outputs[0].detach().log_softmax(1), same.log())
        classes = torch.where((true != ABSENT)[:, None], known.log(), classes)
        joint = likelihood.log() + classes[:, :, None] + outputs[1].detach().log_softmax(1)[:, None]
        posterior = joint.flatten(1).softmax(1).view_as(joint)
        # In the warm-up, only samples with both labels train the noise head. Reviewed suspects would bias it.
        informs = (given != ABSENT) & (self.is_random[batch.ids] | self.is_warm)
        return *outputs, posterior.sum(2), posterior.sum(1) * informs[:, None]

    def loss(self, outputs: Tensors, batch: Batch) -> dict[str, torch.Tensor]:
        logits, type_logits, classes, types = outputs
        terms = {
            "class_ce": cross_entropy(logits, classes, batch.weights),
            "type_ce": cross_entropy(type_logits, types, batch.weights),
        }
        return {"loss": terms["class_ce"] + terms["type_ce"], **terms}
