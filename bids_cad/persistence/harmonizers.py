"""Codecs of the design matrix, the harmonizers and the imputer."""

from bids_cad.design_matrix import DesignMatrix, Spline
from bids_cad.harmonization import ComBat, ComBatGam, CovBat, Glm, GlmMad, Shrink, Unadjusted
from bids_cad.harmonization.imputation import GaussianBlock, Imputer
from bids_cad.harmonization.marginals import Marginals
from bids_cad.harmonization.site_means import SiteMeans
from bids_cad.persistence.codec import Codec

_HARMONIZER = {
    "feature_count": "n_features_in_",
    "confound_names": "confound_names_",
    "design": "design_",
    "is_unobserved": "is_unobserved_",
    "mean": "mean_",
    "tolerance": "tolerance_",
    "coefficients": "coef_",
    "site_terms": "sites_",
}
_COMBAT = _HARMONIZER | {
    "keep_covariates": "keep_covariates",
    "empirical_bayes": "empirical_bayes",
    "mean_only": "mean_only",
    "reference_site": "reference_site",
    "pooled_sd": "sd_",
}
_COVBAT = _COMBAT | {"inverse_scale": "inverse_scale_", "components": "components_", "score_sd": "score_sd_"}
_SHRINK = _HARMONIZER | {
    "is_adjusted": "is_adjusted_",
    "prior_variances": "prior_variances_",
    "site_locations": "locations_",
    "site_spreads": "spreads_",
    "pooled_spread": "spread_",
}
_SITE_MEANS = {
    "site_names": "names",
    "means": "means",
    "ddof": "ddof",
    "sizes": "sizes",
    "is_varying": "is_varying",
    "sd": "sd",
    "axes": "axes",
    "dimensions": "dimensions",
    "variances": "variances",
}
_IMPUTER = {
    "design": "design",
    "site_shares": "site_shares",
    "marginals": "marginals",
    "score_means": "score_means",
    "score_scales": "score_scales",
    "blocks": "blocks",
}

HARMONIZER_CODECS = (
    Codec("spline", Spline, {"mean": "mean", "sd": "sd", "knots": "knots", "mixing": "mixing"}),
    Codec(
        "design",
        DesignMatrix,
        {"site_levels": "site_levels", "splines": "_splines", "level_shares": "_shares"},
    ),
    Codec("unadjusted", Unadjusted, _HARMONIZER),
    Codec("glm", Glm, _HARMONIZER),
    Codec("glm_mad", GlmMad, _HARMONIZER | {"pooled_mad": "mad_"}),
    Codec("combat", ComBat, _COMBAT),
    Codec("combat_gam", ComBatGam, _COMBAT),
    Codec("covbat", CovBat, _COVBAT),
    Codec("shrink", Shrink, _SHRINK),
    Codec("site_means", SiteMeans, _SITE_MEANS),
    Codec("marginals", Marginals, {"quantiles": "quantiles", "is_tied": "is_tied"}),
    Codec("gaussian_block", GaussianBlock, {"mean": "mean", "precision": "precision"}),
    Codec("imputer", Imputer, _IMPUTER),
)
