"""The propensity model's terms, in dense and in sparse form."""

import numpy as np
import pytest
from factories import make_confounds
from scipy import sparse
from scipy.special import expit

from bids_cad.audit import terms
from bids_cad.audit.propensity import PropensityModel


@pytest.mark.parametrize("family_size", [1, 2])
def test_sparse_terms_give_the_propensities_of_dense_terms(monkeypatch, family_size):
    rng = np.random.default_rng(0)
    site_count = terms.MIN_SPARSE_SITE_COUNT
    confounds = make_confounds(1500, rng, site_count).assign(eTIV=rng.normal(size=1500))
    slopes = rng.normal(0, 2, site_count)[np.arange(1500) % site_count]
    labels = rng.random(1500) < expit(slopes * confounds["eTIV"].to_numpy())
    groups = np.arange(1500) // family_size
    new_rows = confounds.replace({"site": {"s0": "unseen"}})

    model = PropensityModel().fit(confounds, labels, groups)
    assert sparse.issparse(model.terms_.build_matrix(confounds))
    predictions = model.predict(new_rows)
    monkeypatch.setattr(terms, "MIN_SPARSE_SITE_COUNT", site_count + 1)
    expected = PropensityModel().fit(confounds, labels, groups)
    assert not sparse.issparse(expected.terms_.build_matrix(confounds))
    assert model.terms_.selected_indices == expected.terms_.selected_indices != []
    np.testing.assert_allclose(model.propensities_, expected.propensities_, atol=1e-10)
    np.testing.assert_allclose(predictions, expected.predict(new_rows), atol=1e-10)
