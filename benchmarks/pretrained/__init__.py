"""Plans beside their peers on pretrained models, on the CPU: make bench-pretrained"""
