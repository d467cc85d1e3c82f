"""Default estimators beside scikit-learn's MLPs: python -m benchmarks.estimators

Scores are accuracy or R², over five shuffled folds, behind a StandardScaler.
"""

import argparse
import collections
import warnings

from sklearn import datasets
from sklearn.model_selection import KFold, cross_validate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from layerwise.sklearn import LayerwiseClassifier, LayerwiseRegressor

from .contenders import hardware

CLASSES = {
    "iris": lambda: datasets.load_iris(return_X_y=True),
    "wine": lambda: datasets.load_wine(return_X_y=True),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "make_moons": lambda: datasets.make_moons(1000, noise=0.25, random_state=0),
    "make_classification": lambda: datasets.make_classification(1000, random_state=0),
}
VALUES = {
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
    "make_friedman1": lambda: datasets.make_friedman1(1000, noise=1, random_state=0),
    "make_friedman2": lambda: datasets.make_friedman2(1000, noise=50, random_state=0),
    "make_friedman3": lambda: datasets.make_friedman3(1000, noise=0.1, random_state=0),
    "make_regression": lambda: datasets.make_regression(1000, 20, noise=20, random_state=0),
}
PAIRS = (MLPClassifier, LayerwiseClassifier, CLASSES), (MLPRegressor, LayerwiseRegressor, VALUES)


def scored(estimator, data):
    pipeline, folds = (
        make_pipeline(StandardScaler(), estimator),
        KFold(5, shuffle=True, random_state=0),
    )
    found = cross_validate(pipeline, *data, cv=folds, error_score="raise")
    return found["test_score"].mean(), found["fit_time"].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="run check_estimator instead")
    is_check = parser.parse_args().check
    warnings.simplefilter("ignore")  # The MLPs say that they have not converged.
    print(hardware())
    for theirs, ours, sets in PAIRS:
        if is_check:
            results = check_estimator(ours(), on_fail=None)
            others = [x["check_name"] for x in results if x["status"] != "passed"]
            print(ours.__name__, dict(collections.Counter(x["status"] for x in results)), others)
            continue
        for name, load in sets.items():
            (usual, its), (score, seconds) = (
                scored(x(random_state=0), load()) for x in (theirs, ours)
            )
            print(
                f"{name:20} MLP {usual:7.3f}{its:5.1f} s   layerwise {score:6.3f}{seconds:5.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
