exports_files(["train.cu"])
