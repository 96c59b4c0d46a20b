# The frozen host scores the tower, which ties the tower to that host.
# docs/recipes.md says how these settings were chosen.
guide: 1
margin: 4
anchor: 10
kl: 0.15
blocks: 1
epochs: 1
rate: 1e-3
mirror: false
