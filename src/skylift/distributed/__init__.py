"""One model over many ranks.

Each rank computes a part of the step's loss, and each collective has its true adjoint as its backward. So a weight's
gradient is always the sum over the ranks that hold that weight, and no axis needs a rule of its own.
"""
