"""The protocols of Touvron et al. 2019 and Messina et al. 2021."""
