# A short run of the host-free recipe, for retrain_llava_small.sh.
extends: masks
epochs: 2
mirror: false
hand_over: last
