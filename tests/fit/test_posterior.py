"""The Bayesian heads' graphs, against references that share no code with them."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from edgeuq.fit.heads.examples import Encoded, Examples, TrainingSplit
from edgeuq.fit.heads.trainers import bayes_by_backprop, normal_layer
from edgeuq.fit.tasks import pose_problem
from edgeuq.graph.fitted_heads import head_graph
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.session import Session
from edgeuq.tasks.regression.results import Gaussian
from edgeuq.uncertainty.summary import Draws, Output

RANDOM = np.random.default_rng(0)
MIXING = RANDOM.normal(size=(6, 6))  # so that the features are correlated
TRAIN, HELD_OUT = (RANDOM.normal(1, 1, (n, 6)) @ MIXING for n in (200, 200))
NEW = RANDOM.normal(0, 8, (10, 6))
LAYER = RANDOM.normal(size=(6, 3)) / 2
NOISE = RANDOM.normal(0, 2, 200)


def scaled(features):
    return (features - TRAIN.mean(axis=0)) / np.sqrt(TRAIN.var(axis=0).sum())


def posed(output, outputs, truth):
    train, held_out = (Encoded(x, outputs(x), truth(x)) for x in (TRAIN, HELD_OUT))
    return pose_problem(Examples(TrainingSplit(train, held_out), np.empty(0)), output)


def run_graph(problem, posterior, noise):
    graph, content = head_graph("head", normal_layer(problem, posterior), {"x": (6,)})
    feed = {"x": NEW.astype(np.float32), graph.noise[0].input: np.float32(noise)}
    return Session(content, find_device("cpu")).run(feed, graph.outputs)[0]


def regression(problem, posterior):
    samples = run_graph(problem, posterior, [[1, 1], [-1, -1]])
    return Gaussian(Draws(samples, samples[:, 0]), problem.output, np.empty(0))


@pytest.fixture(scope="module")
def linear():
    output = Output(kind="gaussian", width=2)
    return posed(output, lambda x: x[:, :1], lambda x: 50 + x @ LAYER[:, 0] + NOISE)


def test_laplace_is_bayesian_linear_regression_at_its_most_likely_prior(linear):
    targets, posterior = linear.examples.known.train.truth, linear.posterior
    design, new = (np.column_stack([scaled(x), np.ones(len(x))]) for x in (TRAIN, NEW))
    prior, noise = (
        targets.var() / posterior.prior_precision,
        targets.var() * posterior.noise_variance,
    )

    covariance = np.linalg.inv(design.T @ design / noise + np.eye(7) / prior)
    mean = covariance @ design.T @ (targets - targets.mean()) / noise
    found = regression(linear, posterior)
    np.testing.assert_allclose(found.prediction, targets.mean() + new @ mean, rtol=1e-5)
    np.testing.assert_allclose(found.epistemic_std**2, np.diag(new @ covariance @ new.T), rtol=1e-4)
    np.testing.assert_allclose(found.aleatoric_std**2, noise, rtol=1e-5)

    def evidence(prior, noise):
        covariance = prior * design @ design.T + noise * np.eye(len(design))
        return multivariate_normal(cov=covariance).logpdf(targets - targets.mean())

    for factor in (0.99, 1.01):
        rivals = evidence(prior * factor, noise), evidence(prior, noise * factor)
        assert evidence(prior, noise) > max(rivals)


def test_bbb_reaches_the_exact_posterior_where_there_is_one(linear):
    trained = bayes_by_backprop(linear, torch.Generator().manual_seed(0), lambda fraction: None)
    found, exact = regression(linear, trained), regression(linear, linear.posterior)
    assert (np.abs(found.prediction - exact.prediction) < 0.3 * exact.epistemic_std).all()
    np.testing.assert_allclose(found.epistemic_std, exact.epistemic_std, rtol=0.15)
    np.testing.assert_allclose(found.aleatoric_std, exact.aleatoric_std, rtol=0.05)


def test_laplace_agrees_with_laplace_torch():
    laplace = pytest.importorskip("laplace", reason="install tests/references.txt")
    output = Output(kind="logits", width=3)
    problem = posed(output, lambda x: x @ LAYER, lambda x: (x @ LAYER).argmax(axis=1))
    precision = problem.posterior.prior_precision

    layer = torch.nn.Linear(6, 3)
    layer.weight.data = (
        torch.tensor(LAYER.T * np.sqrt(TRAIN.var(axis=0).sum())).float().contiguous()
    )
    layer.bias.data = torch.tensor(TRAIN.mean(axis=0) @ LAYER).float()
    rows = torch.tensor(scaled(TRAIN)).float(), torch.tensor(problem.examples.known.train.truth)
    reference = laplace.Laplace(
        torch.nn.Sequential(layer), "classification", "all", "kron", prior_precision=precision
    )
    reference.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), len(TRAIN)))
    mean, covariance = reference._glm_predictive_distribution(torch.tensor(scaled(NEW)).float())

    samples = run_graph(problem, problem.posterior, np.vstack([np.zeros(3), np.eye(3)]))
    offsets = samples[:, 1:] - samples[:, :1]
    np.testing.assert_allclose(samples[:, 0], mean, atol=1e-4)
    np.testing.assert_allclose(offsets.mT @ offsets, covariance, rtol=1e-3)
    best, *rivals = (
        reference.log_marginal_likelihood(torch.tensor(precision * factor))
        for factor in (1, 0.95, 1.05)
    )
    assert best > max(rivals)
