# docker build -f docker/ascend.Dockerfile --build-arg CANN_IMAGE=YOURS -t skylift .
# CANN_IMAGE is Huawei's CANN image for your chip, with Python 3.10 or later. The versions below go with CANN 9.1;
# docs/ascend.md has the others, from 2.7.1 to 2.14.0, and the command that starts the container.
ARG CANN_IMAGE
FROM ${CANN_IMAGE}
ARG TORCH=2.12.0
ARG TORCH_NPU=2.12.0
# torch_npu is made for torch's CPU build, so this must be an index of those.
ARG TORCH_PIP_OPTIONS="--index-url https://download.pytorch.org/whl/cpu"
RUN pip install --no-cache-dir ${TORCH_PIP_OPTIONS} "torch==${TORCH}"
COPY pyproject.toml README.md /opt/skylift/
COPY src /opt/skylift/src
RUN pip install --no-cache-dir "torch==${TORCH}" "torch-npu==${TORCH_NPU}" /opt/skylift && pip uninstall -y triton
WORKDIR /data
ENTRYPOINT ["bash", "-c", "cd /usr/local/Ascend; source $(ls cann/set_env.sh ascend-toolkit/set_env.sh 2>/dev/null | head -1 | xargs realpath); cd - >/dev/null; exec skylift \"$@\"", "skylift"]
