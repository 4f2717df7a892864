image: docker.io/library/busybox:1.37
domain: shop.localhost
price: 12
