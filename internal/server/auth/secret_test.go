package auth

import (
	"encoding/base64"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestSecretThatIsPlainlyNotRandomIsRefused(t *testing.T) {
	for secret, why := range map[string]string{
		"":                                        "has 0 characters",
		"9f2c41d7b08e53a6c1f47e90d3b85a2":         "has 31 characters",
		"rlt_9f2c41d7b08e53a6c1f47e90d3b8":        "has 28 characters",
		strings.Repeat("0", 64):                   "a repeat",
		strings.Repeat("Password1", 5):            "a repeat",
		strings.Repeat("0123456789abcdef", 4):     "a sequence",
		"abcdefghijklmnopqrstuvwxyz0123456789":    "a sequence",
		"REPLACE_ME_WITH_A_LONG_RANDOM_SECRET":    "words",
		"correct-horse-battery-staple-and-more":   "words",
		"9f2c41d7b08e53a6\nc1f47e90d3b85a26":      "one word",
		"9f2c41d7b08e53a6;c1f47e90d3b85a26":       "one word",
		`"9f2c41d7b08e53a6c1f47e90d3b85a26"`:      "one word",
		strings.Repeat(newSecret(), maxSecret/50): "at most 512",
	} {
		if err := CheckSecret(secret); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q: got %v, want %q", secret, err, why)
		}
	}
}

func TestSecretsOfTheUsualGeneratorsAreTaken(t *testing.T) {
	random, data := rand.NewChaCha8([32]byte{}), make([]byte, 32)
	for range 2000 {
		_, _ = random.Read(data)
		for _, secret := range []string{
			hex.EncodeToString(data), hex.EncodeToString(data[:16]), base64.StdEncoding.EncodeToString(data), base64.RawURLEncoding.EncodeToString(data[:24]), newSecret(),
		} {
			if err := CheckSecret(secret); err != nil {
				t.Fatalf("%s: %v", secret, err)
			}
		}
	}
}
