# docker build -f docker/cuda.Dockerfile -t skylift .
# docker run --gpus all --ipc host -v "$PWD:/data" skylift doctor
# torch's wheels bring the CUDA libraries, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.12-slim
# torch.compile builds small C launchers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md /opt/skylift/
COPY src /opt/skylift/src
RUN pip install --no-cache-dir -c /opt/skylift/constraints.txt '/opt/skylift[quant]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
ENTRYPOINT ["skylift"]
