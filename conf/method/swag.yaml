# Members drawn from a Gaussian over the weights that training visits (Maddox et al. 2019).
name: swag
