# One network with an input and an output for each member (Havasi et al. 2021).
name: mimo
