"""The binding of libmegaaot_aot. It knows nothing of PyTorch.

Nothing of the C interface is declared by hand: `declarations` is generated from the public headers.
`library` opens the library and turns each failed status into an exception. `handles` wraps the
library's objects, so that each is freed when Python lets go of it. `history` keeps the library's
events for receipts.
"""
