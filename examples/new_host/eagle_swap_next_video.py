"""LLaVA-NeXT-Video as a host: where its tower is, its last connector layer, and that it tuned the tower itself."""

from eagle_swap.adapters.llava import LlavaAdapter

ADAPTER = LlavaAdapter(
    family="llava",
    model_types=("llava_next_video",),
    tower="vision_tower",
    connector=r"multi_modal_projector\.linear_2",
    tunes_tower=True,
)
