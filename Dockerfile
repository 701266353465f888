FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv --without-pip /opt/moescope && pip --python /opt/moescope/bin/python install --no-cache-dir /source

# Injected pods run `sh`, `python`, `moescope` and `rebalance` from this image's PATH.
FROM python:3.12-slim
COPY --from=build /opt/moescope /opt/moescope
ENV PATH=/opt/moescope/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 9663
ENTRYPOINT ["moescope"]
CMD ["agent", "--listen", "0.0.0.0:9663"]
