"""--study t-masking: the protocol of Messina et al. 2021."""
