package fingerprint

var Hash = sum
