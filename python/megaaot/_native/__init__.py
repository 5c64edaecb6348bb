"""The binding of libmegaaot_aot. It knows nothing of PyTorch.

`library` opens the library and turns each failed status into an exception. `handles` wraps the
library's objects, so that each is freed when Python lets go of it. `history` keeps the library's
events for receipts.
"""
