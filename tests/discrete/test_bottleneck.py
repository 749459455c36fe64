import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import logit, rel_entr, softmax
from scipy.stats import entropy
from sklearn.exceptions import ConvergenceWarning

from lightning_mi.discrete import bottleneck_curve, information_bottleneck

NOISY_BIT = [[0.45, 0.05], [0.05, 0.45]]
BOTH_FORMS = pytest.mark.parametrize("deterministic", [False, True])


def random_joint(seed, rows=7, columns=3):
    return np.random.default_rng(seed).dirichlet(np.full(rows * columns, 0.5)).reshape(rows, columns)


def information(table):
    return entropy(table.ravel(), np.outer(table.sum(1), table.sum(0)).ravel(), base=2)


def partitions(count):
    if count == 1:
        return [[0]]
    return [[*start, last] for start in partitions(count - 1) for last in range(max(start) + 2)]


@pytest.mark.parametrize("beta", [0, 1, 1.5, 1.562])
def test_a_noisy_bit_is_dropped_below_the_critical_beta(beta):
    result = information_bottleneck(NOISY_BIT, beta=beta)
    assert (result.i_xt, result.i_ty, result.clusters, result.converged) == (0, 0, 1, True)


@pytest.mark.parametrize("beta", [1.563, 1.6, 2, 5])
def test_a_noisy_bit_follows_its_closed_form(beta):
    flip = brentq(lambda d: logit(d) - 0.8 * beta * logit(0.1 + 0.8 * d), 1e-12, 0.4999)
    result = information_bottleneck(NOISY_BIT, beta=beta)
    assert result.converged
    assert result.i_xt == pytest.approx(1 - entropy([flip, 1 - flip], base=2), abs=1e-6)
    assert result.i_ty == pytest.approx(1 - entropy([0.1 + 0.8 * flip, 0.9 - 0.8 * flip], base=2), abs=1e-6)


def test_the_deterministic_form_jumps_at_its_closed_form():
    below, above = bottleneck_curve(NOISY_BIT, betas=[1.88321, 1.88323], deterministic=True)
    assert (below.i_xt, below.i_ty) == (0, 0)
    assert (above.i_xt, above.i_ty) == pytest.approx((1, 0.531004), abs=1e-6)


@BOTH_FORMS
@pytest.mark.parametrize("beta", [1e4, 1e9, 1e300])
@pytest.mark.filterwarnings("error")
def test_large_beta_keeps_everything_without_underflow(beta, deterministic):
    table = np.array([[5, 0, 0], [0, 3, 1], [1, 1, 1], [0, 0, 1e-9]])
    result = information_bottleneck(table, beta=beta, deterministic=deterministic)
    assert result.converged
    assert result.i_ty == pytest.approx(information(table), abs=1e-8)
    assert result.i_xt == pytest.approx(entropy(table.sum(1), base=2), abs=1e-6)
    np.testing.assert_allclose(result.encoder.sum(axis=1), 1)


@pytest.mark.parametrize("most", [None, 2])
@pytest.mark.parametrize("seed", range(6))
def test_the_deterministic_form_matches_exhaustive_search(seed, most):
    table, beta = random_joint(seed), 2.5 + seed
    encoders = np.eye(7)[[each for each in partitions(7) if max(each) < (most or 7)]]
    pooled = encoders.transpose(0, 2, 1) @ table
    size = entropy(pooled.sum(2), base=2, axis=1)
    kept = size + entropy(table.sum(0), base=2) - entropy(pooled.reshape(len(pooled), -1), base=2, axis=1)
    result = information_bottleneck(table, beta=beta, deterministic=True, clusters=most)
    assert result.objective == pytest.approx((size - beta * kept).min(), abs=1e-9)
    assert set(result.encoder.ravel()) <= {0, 1}


@pytest.mark.parametrize("seed", range(3))
def test_the_soft_encoder_is_a_fixed_point_no_worse_than_plain_iteration(seed):
    table, beta = random_joint(seed), 6
    mass = table.sum(axis=1, keepdims=True)

    def update(encoder):
        pooled = encoder.T @ table
        divergence = rel_entr((table / mass)[:, None], pooled / pooled.sum(1, keepdims=True)).sum(axis=2)
        return softmax(np.log(pooled.sum(1)) - beta * divergence, axis=1)

    plain = np.random.default_rng(seed).dirichlet(np.ones(7), 7)
    for _ in range(300):
        plain = update(plain)
    result = information_bottleneck(table, beta=beta)
    np.testing.assert_allclose(update(result.encoder), result.encoder, atol=1e-5)
    assert result.i_xt == pytest.approx(information(mass * result.encoder))
    assert result.i_ty == pytest.approx(information(result.encoder.T @ table))
    assert result.objective <= information(mass * plain) - beta * information(plain.T @ table) + 1e-8


def test_a_table_with_a_zero_matches_a_search_over_a_grid():
    table, beta = np.array([[4, 0], [1, 5]]) / 10, 1.5
    grid = np.linspace(0, 1, 201)
    encoders = np.array([[[a, 1 - a], [b, 1 - b]] for a in grid for b in grid])
    pooled = encoders.transpose(0, 2, 1) @ table
    size = entropy(pooled.sum(2), base=2, axis=1)
    i_xt = size - entropy(encoders, base=2, axis=2) @ table.sum(1)
    i_ty = size + 1 - entropy(pooled.reshape(-1, 4), base=2, axis=1)
    best = (i_xt - beta * i_ty).min()
    assert best - 1e-4 < information_bottleneck(table, beta=beta).objective <= best + 1e-9 < 0


@BOTH_FORMS
def test_the_curve_rises_and_converges(deterministic):
    table = random_joint(0, 12, 4)
    frame = bottleneck_curve(table, deterministic=deterministic, restarts=2).to_frame()
    assert frame.converged.all()
    assert frame[["i_xt", "i_ty"]].diff().min().min() > -1e-9
    assert frame.i_ty.iloc[0] == 0
    assert 0.99 * information(table) < frame.i_ty.iloc[-1] <= information(table) + 1e-12


@BOTH_FORMS
def test_samples_give_what_their_crosstab_gives(deterministic):
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 300)
    x = np.array(list("fedcba"))[y + random.integers(0, 4, 300)]
    sampled = information_bottleneck(x.tolist(), y, beta=5, deterministic=deterministic)
    tabled = information_bottleneck(pd.crosstab(x, y), beta=5, deterministic=deterministic)
    assert sampled.clusters > 1
    assert sampled.x_symbols.tolist() == tabled.x_symbols.tolist() == list("abcdef")
    np.testing.assert_allclose(sampled.encoder, tabled.encoder)


@BOTH_FORMS
def test_many_rows_that_fix_the_label_compress_to_the_label(deterministic):
    rows = np.indices((2,) * 13).reshape(13, -1).T
    parity = rows.sum(axis=1) % 2
    result = information_bottleneck(rows, parity, beta=1.5, deterministic=deterministic)
    assert (result.i_xt, result.i_ty) == pytest.approx((1, 1))
    np.testing.assert_array_equal(result.x_symbols, rows)
    np.testing.assert_array_equal(result.decoder.argmax(axis=1)[result.assignment], parity)


def test_symbols_of_unlike_types_are_sorted():
    result = information_bottleneck(["a", 10, (1, 2), 9], [0, 1, 1, 1], beta=3)
    assert result.x_symbols.tolist() == [9, 10, (1, 2), "a"]
    assert result.assignment.tolist() == [0, 0, 0, 1]


def test_empty_rows_and_columns_change_nothing():
    result = information_bottleneck([[9, 0, 1], [0, 0, 0], [1, 0, 9]], beta=2)
    assert (result.i_xt, result.i_ty) == pytest.approx((0.69643, 0.40723), abs=1e-5)
    np.testing.assert_allclose(result.encoder[1], [0.5, 0.5], atol=1e-6)


def test_a_run_cut_short_says_so():
    with pytest.warns(ConvergenceWarning, match="beta = 6"):
        result = information_bottleneck(random_joint(0), beta=6, max_iter=1)
    assert not result.converged
    assert information_bottleneck(random_joint(0), beta=6).objective < result.objective


def test_tables_past_the_limit_are_refused():
    with pytest.raises(ValueError, match="Pass clusters=3355"):
        information_bottleneck(random_joint(0, 5000), beta=2)
    with pytest.raises(ValueError, match="Group the rare symbols"):
        information_bottleneck(np.arange(5000), np.arange(5000), beta=2)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([0, 1, 1], {}, "pass both x and y"),
        ([["a"]], {}, "not numeric"),
        ([[1, -1]], {}, "not negative"),
        ([[1, np.nan]], {}, "finite"),
        ([[0, 0]], {}, "not all zero"),
        ([0.5, 1], {"y": [0, 1]}, "lightning_mi.measure"),
        (NOISY_BIT, {"beta": np.inf}, "beta must"),
        (NOISY_BIT, {"beta": -1}, "beta must"),
        (NOISY_BIT, {"clusters": 0}, "clusters must"),
        (NOISY_BIT, {"tol": 0}, "tol must"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        information_bottleneck(x, **{"beta": 2, **options})
