# Networks trained independently (Lakshminarayanan et al. 2017).
name: deep_ens
