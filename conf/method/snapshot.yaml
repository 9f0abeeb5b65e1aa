# One run in cosine cycles, with a member at the end of each (Huang et al. 2017).
name: snapshot
