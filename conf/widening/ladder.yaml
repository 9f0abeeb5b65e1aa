# The paper's Table 4: one channel more for each member.
name: ladder
first: 1
step: 1
