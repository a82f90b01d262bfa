# docker build --tag bids-cad .                   for a GPU or the CPU
# docker build --tag bids-cad --build-arg TORCH=cpu .
# docker build --tag bids-cad:cuda12 --build-arg TORCH=cuda12 .   for a P100, a V100 or a driver older than 580
# docker build --tag bids-cad:fsl --target fsl .  with FSL, which is for non-commercial use only
#
# BASE is any Debian or Ubuntu that has Python 3.14 as python3.
ARG BASE=docker.io/library/python:3.14-slim-trixie
ARG MICROMAMBA=docker.io/mambaorg/micromamba:2

FROM ${BASE} AS system
# LightGBM's wheel needs the system's OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -r /var/lib/apt/lists/*

# `--build-context wheels=DIR` puts wheels here that need not be downloaded, and `--secret id=certificates`
# gives pip those of a proxy. Neither stays in the image.
FROM scratch AS wheels
COPY requirements.lock /

FROM system AS dependencies
ARG TORCH=cuda
ENV PATH=/opt/bids-cad/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/requirements.lock
COPY requirements.lock setup.cfg pyproject.toml /src/
# PyTorch 2.14 is the last release with wheels for CUDA 12. It pins its own CUDA libraries, in place of the lock's.
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=certificates set -e; \
    [ ! -s /run/secrets/certificates ] || export PIP_CERT=/run/secrets/certificates; \
    python3 -m venv /opt/bids-cad; \
    case "$TORCH" in \
        cpu) pip install --no-deps --find-links /wheels --index-url https://download.pytorch.org/whl/cpu torch;; \
        cuda) pip install --no-deps torch;; \
        cuda12) sed -i -E '/^(cuda-|nvidia-|triton=)/d; s/^torch==.*/torch==2.14.*/' /src/requirements.lock; \
            pip install --no-deps --find-links /wheels --index-url https://download.pytorch.org/whl/cu126 torch;; \
        *) echo "TORCH must be cuda, cuda12 or cpu." >&2; exit 64;; \
    esac; \
    sed -n '/^install_requires/,/^$/s/^ \+//p' /src/setup.cfg > /tmp/required; \
    pip install --find-links /wheels --requirement /tmp/required setuptools

FROM dependencies AS wheel
COPY README.md LICENSE /src/
COPY bids_cad /src/bids_cad
RUN pip wheel --no-deps --no-index --no-build-isolation --wheel-dir /dist /src

FROM system AS app
COPY --from=dependencies /opt/bids-cad /opt/bids-cad
# With `--gpus`, NVIDIA's runtime lends the driver's libraries for these uses.
ENV PATH=/opt/bids-cad/bin:$PATH LANG=C.UTF-8 NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN --mount=type=bind,from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --no-index --no-deps /dist/*.whl && pip check
ENTRYPOINT ["bids-cad"]

FROM ${MICROMAMBA} AS fsl-packages
USER root
RUN micromamba create --yes --prefix /opt/fsl --override-channels \
    --channel https://fsl.fmrib.ox.ac.uk/fsldownloads/fslconda/public/ --channel conda-forge \
    fsl-flirt fsl-fnirt fsl-fugue

FROM app AS fsl
COPY --from=fsl-packages /opt/fsl /opt/fsl
# Last on the path, since it may hold a Python of its own.
ENV FSLDIR=/opt/fsl FSLOUTPUTTYPE=NIFTI_GZ PATH=$PATH:/opt/fsl/bin

# Building this runs the tests that need FSL. They would skip without it, so that is checked first.
FROM fsl AS fsl-tests
COPY requirements.lock /src/
COPY tests/*.py /src/tests/
RUN --mount=type=secret,id=certificates set -e; \
    [ ! -s /run/secrets/certificates ] || export PIP_CERT=/run/secrets/certificates; \
    pip install --no-cache-dir --constraint /src/requirements.lock hypothesis nitransforms playwright pytest; \
    python -c "from bids_cad.workflows import fsl; fsl.require_fsl()"; \
    python -m pytest /src/tests/test_fsl.py

FROM app
