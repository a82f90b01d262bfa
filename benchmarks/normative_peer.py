"""Fit PCNtoolkit to a split that normative.py wrote. It runs in an environment of its own.

Usage: python normative_peer.py DIRECTORY {warped,gaussian}
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from pcntoolkit import BLR, BsplineBasisFunction, NormativeModel, NormData

CONFOUNDS = ["site", "age", "sex", "head_size"]


def main() -> None:
    """Write the test rows' z-scores, and the CPU seconds of fitting and predicting, to the directory."""
    directory = Path(sys.argv[1])
    tables = [pd.read_csv(directory / f"{name}.csv", dtype={"sex": str}) for name in ("train", "test")]
    features = [name for name in tables[0] if name not in CONFOUNDS]
    train, test = (
        NormData.from_dataframe(name, table, ["age", "head_size"], ["sex", "site"], features)
        for name, table in zip(("train", "test"), tables, strict=True)
    )
    warp = {"warp_name": "warpsinharcsinh", "warp_reparam": True} if sys.argv[2] == "warped" else {}
    template = BLR(
        fixed_effect=True,
        heteroskedastic=True,
        basis_function_mean=BsplineBasisFunction(basis_column=0, degree=3, nknots=5),
        **warp,
    )
    model = NormativeModel(
        template,
        savemodel=False,
        evaluate_model=False,
        saveresults=False,
        saveplots=False,
        save_dir=str(directory),
    )
    # `fit` would also compute the training rows' centiles and likelihoods, which bids-cad does not.
    model.predict = lambda data: data
    start = time.process_time()
    model.fit(train)
    z = model.compute_zscores(test)["Z"].to_pandas()
    seconds = time.process_time() - start
    z[features].to_csv(directory / "z.csv", index=False)
    (directory / "time.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
