"""Launching the ranks of a job, and data, tensor, pipeline, context and expert parallelism over them.

Each rank computes a part of the step's loss, and the backward of each collective is its true adjoint. So a weight's
gradient is always the sum over the ranks that hold that weight, and no mesh axis needs a scaling rule of its own.
"""
