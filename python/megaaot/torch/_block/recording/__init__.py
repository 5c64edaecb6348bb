"""Records a block, on stand-ins for its tensors. A hit imports none of this."""
