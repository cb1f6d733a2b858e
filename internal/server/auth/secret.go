package auth

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

const (
	// secretPrefix lets a scanner find a token that has leaked.
	secretPrefix = "rlt_"

	minSecret, maxSecret = 32, 512
	// minPairs is half of what 32 random hex digits have on average.
	minPairs = 12
)

// secretHash is all that is stored of a secret. Secrets are random, so a fast hash is enough.
type secretHash [sha256.Size]byte

func hashOf(secret string) secretHash { return sha256.Sum256([]byte(secret)) }

func newSecret() string { return secretPrefix + rand.Text() + rand.Text() }

// bearerSyntax is that of RFC 6750. It passes through headers and cookies unchanged.
var bearerSyntax = regexp.MustCompile(`^[A-Za-z0-9._~+/=-]*$`)

// CheckSecret refuses a secret that is plainly not random. No test can show that one is. Its errors never quote it.
func CheckSecret(secret string) error {
	const advice = "; make one with `openssl rand -hex 32`"
	random := strings.TrimPrefix(secret, secretPrefix)
	oneCase := random == strings.ToLower(random) || random == strings.ToUpper(random)
	switch {
	case !bearerSyntax.MatchString(secret) || len(secret) > maxSecret:
		return fmt.Errorf("the secret must be one word of at most %d letters, digits and any of -._~+/=%s", maxSecret, advice)
	case len(random) < minSecret:
		return fmt.Errorf("the secret is too weak: it has %d characters, and needs %d random ones%s", len(random), minSecret, advice)
	case distinctPairs(random) < minPairs, oneCase && !strings.ContainsAny(random, "0123456789"):
		return errors.New("the secret is too weak: it looks like words, a repeat or a sequence" + advice)
	}
	return nil
}

// distinctPairs counts the different pairs of neighbouring characters, but for those of a run such as "aaa" or "123".
func distinctPairs(text string) int {
	pairs := map[string]bool{}
	for i := 1; i < len(text); i++ {
		if step := int(text[i]) - int(text[i-1]); step < -1 || step > 1 {
			pairs[text[i-1:i+1]] = true
		}
	}
	return len(pairs)
}
