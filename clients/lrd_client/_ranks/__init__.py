"""How the ranks of one job agree, through torch.distributed's store. It knows nothing of the daemon."""
