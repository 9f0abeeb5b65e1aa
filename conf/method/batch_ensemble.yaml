# Members that share their weights, and each scale them by a rank-one matrix (Wen et al. 2020).
name: batch_ensemble
