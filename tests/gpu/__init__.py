"""The GPU path, from client through daemons to client, against the CUDA and RDMA doubles."""
