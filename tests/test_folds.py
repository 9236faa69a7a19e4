import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

from layermix import InputError
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.folds import CrossValidation
from layermix.datamodules.module import Order


@pytest.mark.parametrize("seed", range(60))
def test_grouped_folds_keep_groups_whole_and_hold_both_classes(seed):
    random = np.random.default_rng(seed)
    count = random.integers(2, 7)
    sizes = random.geometric(0.3, random.integers(2 * count, 40)) ** random.integers(1, 3)
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = (random.random(len(groups)) < random.choice([0, 0.1, 0.5], len(sizes))[groups]).astype(
        int
    )
    labels[groups < count] = 1
    labels[groups >= len(sizes) - count] = 0
    folds = CrossValidation().assign(labels, groups, count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(sizes)
    assert len(set(zip(labels, folds, strict=True))) == 2 * count


def test_grouped_folds_are_balanced_and_follow_the_seed():
    random = np.random.default_rng(0)
    groups, labels = random.integers(500, size=3000), (random.random(3000) < 0.1).astype(int)
    first, again, other = (CrossValidation().assign(labels, groups, 5, seed) for seed in (0, 0, 1))
    assert np.ptp(np.bincount(first)) < 15 and np.ptp(np.bincount(first, labels)) < 3
    assert np.array_equal(first, again) and (first != other).mean() > 0.5


def test_stratified_folds_are_scikit_learns():
    labels = np.arange(50) % 3 // 2
    folds = CrossValidation("stratified").assign(labels, np.zeros(50), 5, 42)
    splits = StratifiedKFold(5, shuffle=True, random_state=42).split(labels, labels)
    assert all((folds[test] == fold).all() for fold, (_, test) in enumerate(splits))


def test_too_few_groups_are_refused():
    with pytest.raises(InputError, match="4 groups have factual rows"):
        CrossValidation().assign(np.arange(40) % 2, np.arange(40) // 10, 5, 0)


def test_no_question_is_in_two_of_train_validation_and_test():
    order = np.random.default_rng(0).permutation(60)
    groups, labels = order // 3, (order % 3 > 0).astype(int)
    outer = CrossValidation().assign(labels, groups, 5, 0)
    data = ActivationDataModule(np.zeros((60, 1, 1)), labels, groups).subset(outer != 0)
    data.serve(Order(data.activations.sites, batch_size=8))
    parts = [set(groups[rows]) for rows in (*data.split(), data.predict_rows)]
    assert all(parts) and sum(map(len, parts)) == len(set.union(*parts)) == 20


def test_one_group_is_not_told_to_use_fewer_folds():
    with pytest.raises(InputError, match="stratified") as refusal:
        CrossValidation().assign(np.arange(40) % 2, np.zeros(40, dtype=int), 5, 0)
    assert "--cv.folds" not in str(refusal.value)
