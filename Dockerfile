# A Ray node with Stagestorm on it. docker-compose.yml runs it as the head and as each worker.
FROM python:3.11.14-slim-bookworm

# Each worker runs a Toxiproxy of its own, in front of the actors that are placed on it.
COPY --from=ghcr.io/shopify/toxiproxy:2.11.0 /toxiproxy /usr/local/bin/toxiproxy-server

# The dependencies come first, so that a change to the source does not install them again.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

# What your own pipeline imports, such as "openai asyncpg".
ARG PACKAGES=""
RUN set -f; [ -z "$PACKAGES" ] || pip install --no-cache-dir --requirement requirements.txt $PACKAGES

COPY README.md LICENSE ./
COPY harness harness
COPY chaos chaos
COPY loadprofiles loadprofiles
COPY grafana grafana
RUN pip install --no-cache-dir --no-deps .
COPY docker/run-demo /usr/local/bin/run-demo

# Unless it finds this file in HOME, Ray asks cloud metadata addresses where it is running, even
# with usage statistics off. HOME is open to any user id, so that runs can belong to yours.
COPY docker/ray_bootstrap_config.yaml /home/stagestorm/ray_bootstrap_config.yaml
RUN mkdir /home/stagestorm/.ray && chmod -R a+rwX /home/stagestorm && chmod a+rx /usr/local/bin/run-demo
ENV HOME=/home/stagestorm \
    USER=stagestorm \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_AUTH_MODE=token \
    RAY_worker_niceness=0

USER 1000:1000
WORKDIR /plans
CMD ["stagestorm", "--help"]
