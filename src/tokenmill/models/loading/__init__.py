"""Reading a checkpoint's files, and handing its tensors to the layers that ask for them."""
