# The agent, for a pool of kind "kubernetes". Build on it to add what your tasks need.
# Python calls need the minor version of Python that submits them:
#     docker build --build-arg PYTHON=3.12 --tag rota .
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# tini reaps orphans where nothing else is pid 1. In rota's Pods, Kubernetes does that.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home rota \
    && chmod 1777 /home/rota

COPY . /usr/src/rota
RUN pip install --no-cache-dir --constraint /usr/src/rota/constraints.txt /usr/src/rota

# By number, so that `runAsNonRoot` can check it.
USER 10001
# Also for a Pod that is given another user's number, which has no home of its own.
ENV HOME=/home/rota
WORKDIR /home/rota
ENTRYPOINT ["tini", "--"]
CMD ["rota", "--help"]
