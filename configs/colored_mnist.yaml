# DomainBed's ColoredMNIST, with its network and its default settings.
base: rotated_mnist
data: {layout: colored_mnist, target: +90%}
model: {name: mnist_cnn_red_green}
