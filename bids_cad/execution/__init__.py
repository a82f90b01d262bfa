"""Run Nipype workflows and analysis tasks locally or on a cluster.

This is the only package that uses or overrides Nipype's private members.
"""

import os

# Nipype would otherwise query a server for its latest version.
os.environ["NIPYPE_NO_ET"] = "1"
