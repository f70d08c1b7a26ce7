"""Random sequences of commands, with the user's files lying about, against a model of what each image is."""

import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

from helpers import write_files
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from life_cycle import add, photos, review, train

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import SPLITS
from fastnoisy.training import trainer
from fastnoisy.training.evaluation import Evaluator
from fastnoisy.training.splits import choose_splits

RUNS = st.sampled_from(["first", "second"])
FOREIGN = {
    "data": ["train-000001.tar", "val-0.tar", "labels-000001.parquet", ".notes.tmp"],
    "first": [".notes.tmp", "checkpoint-1.safetensors"],
    "second": ["checkpoint-000000777.safetensors", "notes.txt"],
    "exported": ["README.md", "model.onnx", ".config.json.tmp"],
}
# The first data set has the photos 0 to 29, so most later ones are copies of those.
ARRIVALS = st.lists(st.tuples(st.integers(0, 40), st.sampled_from(SPLITS), st.booleans()), min_size=2, max_size=8)


class LifeCycle(RuleBasedStateMachine):
    """A photo is known by its seed, and so are its copies. The product is never asked which are copies."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="life-cycle-"))
        self.data = self.folder / "data"
        self.seeds = {}
        self.trained = {}
        self.foreign = {}
        self.sources = 0

    def teardown(self):
        shutil.rmtree(self.folder)

    def add(self, arrivals):
        self.sources += 1
        name = f"source-{self.sources}"
        self.seeds |= {f"{name}/{number}.jpg": seed for number, (seed, _, _) in enumerate(arrivals)}
        add(self.folder, name, [photos([seed], split, resaved=resaved)[0] for seed, split, resaved in arrivals])

    def litter(self, place):
        files = {f"{place}/{name}": f"my own {name}".encode() for name in FOREIGN[place]}
        write_files(self.folder, files)
        self.foreign |= files

    def seeds_of(self, dataset, ids):
        return {self.seeds[key] for key in dataset.keys(ids)}

    @initialize()
    def start(self):
        self.add([(seed, "train", False) for seed in range(30)])
        for place in FOREIGN:
            self.litter(place)
        self.train("first", 0)

    @rule(arrivals=ARRIVALS)
    def append(self, arrivals):
        self.add(arrivals)

    @rule(arrivals=ARRIVALS, resaved=st.booleans())
    def shard_again(self, arrivals, resaved):
        shutil.rmtree(self.data)
        self.add([(seed, "train", resaved) for seed in range(15, 45)] + arrivals)
        self.litter("data")

    @rule(picks=st.dictionaries(st.integers(0, 99), st.sampled_from([0, 1, 2, None]), min_size=1, max_size=3))
    def relabel(self, picks):
        keys = Dataset(self.data).keys()
        try:
            review(self.data, {keys[pick % len(keys)]: label for pick, label in picks.items()})
        except FastnoisyError as error:
            assert "would undo later corrections" in str(error)

    @precondition(lambda self: fastnoisy.relabel(self.data)["current"])
    @rule()
    def undo(self):
        fastnoisy.relabel(self.data, undo=True)

    @rule(run=RUNS, seed=st.integers(0, 1))
    def train(self, run, seed):
        """The model learns what a run trains on from the batches that it is given."""
        plans = trainer.training_plans

        def watched(dataset, *arguments):
            for plan in plans(dataset, *arguments):
                self.trained.setdefault(run, set()).update(self.seeds_of(dataset, plan.ids))
                yield plan

        is_new = run not in self.trained
        try:
            with patch.object(trainer, "training_plans", watched):
                train(self.data, self.folder / run, seed=seed)
        except FastnoisyError:
            assert not is_new  # a finished run refuses other data, labels and seeds

    @rule(run=RUNS)
    def export(self, run):
        if run in self.trained:
            # timm cannot give micro_cnn a head, so the run's own network stands in for timm's.
            with patch("fastnoisy.serving.exporting._timm_model", lambda trained, _: trained.method.module):
                assert fastnoisy.export(self.folder / run, self.folder / "exported")["label_names"] == ["0", "1", "2"]

    @invariant()
    def no_foreign_file_changes(self):
        assert {name: (self.folder / name).read_bytes() for name in self.foreign} == self.foreign

    @invariant()
    def no_group_is_on_two_sides(self):
        dataset = Dataset(self.data)
        splits = choose_splits(dataset, Settings())
        sides = [self.seeds_of(dataset, ids) for ids in (splits.train, splits.val, dataset.split("test"))]
        assert len(set.union(*sides)) == sum(map(len, sides))

    @invariant()
    def eval_scores_every_image_that_the_run_has_not_trained_on_and_no_other(self):
        dataset = Dataset(self.data)
        for run, trained in self.trained.items():
            for split in ("val", "test"):
                members = self.seeds_of(dataset, dataset.split(split))
                scored = self.scored(run, split)
                assert not scored & trained
                assert scored >= members - trained

    def scored(self, run, split):
        with patch.object(Evaluator, "predict", autospec=True, side_effect=Evaluator.predict) as predict:
            try:
                result = fastnoisy.eval(self.folder / run, split=split)
            except FastnoisyError as error:
                assert "none is left to score" in str(error) or f"has no {split} split" in str(error)
                return set()
        evaluator, ids = predict.call_args.args[:2]
        assert result["samples"] == len(ids)
        return self.seeds_of(evaluator.dataset, ids)


TestLifeCycle = LifeCycle.TestCase
TestLifeCycle.settings = settings(max_examples=10, stateful_step_count=8)
