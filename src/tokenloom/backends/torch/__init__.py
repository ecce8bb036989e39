"""The torch back end: the forward pass run eagerly, through Triton kernels on a GPU or plain operations anywhere."""
