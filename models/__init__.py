"""What a network is: the IR, its passes, its files, and the SEW ResNet."""
