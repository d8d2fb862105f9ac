# An image whose commands have an RDMA device, with no --privileged, --device or added capability.
# From the root of the checkout:
#
#     packaging/build
#     docker build --tag softverbs --file examples/Dockerfile target/packages
#     docker run --rm softverbs ibv_devinfo
FROM debian:12-slim
COPY softverbs_*.deb /tmp/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends /tmp/softverbs_*.deb ibverbs-utils rdmacm-utils \
    && rm -rf /tmp/softverbs_*.deb /var/lib/apt/lists/*
USER nobody
ENTRYPOINT ["softverbs", "run", "--"]
CMD ["softverbs", "doctor"]
