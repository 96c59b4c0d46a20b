# The lowest Python and torch that eagle-swap declares, as CPU builds. requirements.txt goes on top of it.
channels: [conda-forge]
dependencies:
  - python=3.9
  - pytorch=2.0.0=cpu_generic*
  - torchvision=0.15.*=cpu*
  - pip
