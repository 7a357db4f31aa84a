"""Which allocator has the node's GPUs."""

from gpuslice.gpus.inventory import Mode


def mode_now(wanted: str, *, has_shares: bool, has_claims: bool) -> tuple[Mode, str]:
    """With the reason why it takes no pods, while those of the other allocator remain."""
    if wanted == "dra" and has_shares:
        return "shares", "it changes to the mode dra once its pods with shares have ended"
    if wanted == "shares" and has_claims:
        return "dra", "it changes to the mode shares once its pods with claims have ended"
    return "dra" if wanted == "dra" else "shares", ""
