# A Gaussian over one network's last layer, sampled many times (Daxberger et al. 2021).
name: laplace
