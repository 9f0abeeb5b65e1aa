# The paper's widths, raised until the fifth member's are multiples of 16, which hardware computes
# as fast: LeNet 12-28, ... 16-32; ResNet-18 72, ... 80. Hidden linear layers are doubled.
name: wide
lift: 16
linear: 2
