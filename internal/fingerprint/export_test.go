package fingerprint

var Decodes = decodes
