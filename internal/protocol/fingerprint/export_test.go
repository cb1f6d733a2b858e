package fingerprint

var (
	Decodes = decodes
	Hash    = sum
)
