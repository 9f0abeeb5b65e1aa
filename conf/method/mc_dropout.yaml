# One network with dropout before its last layer, sampled many times (Gal and Ghahramani 2016).
name: mc_dropout
