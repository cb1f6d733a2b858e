package sdk

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
)

// environment reads the variables of a [Dial] with no target, and gathers their faults.
// Each is named for the flag that means the same on the command line.
type environment struct{ faults []error }

// fromEnvironment returns the ledger's address, and sets the credentials that no option has set.
func (s *settings) fromEnvironment() (target string, err error) {
	var e environment
	if _, set := os.LookupEnv("RETRYLEDGER_SERVER"); !set {
		return "", errors.New("the ledger's address is empty: give it to sdk.Dial, or set RETRYLEDGER_SERVER")
	}
	target = e.text("RETRYLEDGER_SERVER")
	if s.link.Token == "" && s.link.TokenFile == (link.File{}) {
		s.link.Token, s.link.TokenFile = e.token()
	}
	if s.link.TLS == nil {
		s.link.TLS = e.tls()
	}
	if !s.link.Insecure {
		s.link.Insecure = e.flag("RETRYLEDGER_INSECURE")
	}
	if s.guard.Keys == nil {
		s.guard.Keys = e.keyRing()
	}
	return target, errors.Join(e.faults...)
}

func (e *environment) note(err error) { e.faults = append(e.faults, err) }

// text refuses an empty value, which is what a missing secret leaves behind.
func (e *environment) text(name string) string {
	value, set := os.LookupEnv(name)
	if value = strings.TrimSpace(value); set && value == "" {
		e.note(fmt.Errorf("%s is set but empty: give it a value, or unset it", name))
	}
	return value
}

func (e *environment) file(name string) link.File {
	return link.File{Setting: name, Path: e.text(name)}
}

func (e *environment) flag(name string) bool {
	value := e.text(name)
	on, err := strconv.ParseBool(value)
	if value != "" && err != nil {
		e.note(fmt.Errorf("%s must be true or false", name))
	}
	return on
}

func (e *environment) token() (string, link.File) {
	token, file := e.text("RETRYLEDGER_TOKEN"), e.file("RETRYLEDGER_TOKEN_FILE")
	if file.Path == "" {
		return token, link.File{}
	}
	if token != "" {
		e.note(errors.New("set RETRYLEDGER_TOKEN or RETRYLEDGER_TOKEN_FILE, not both"))
	}
	return "", file
}

func (e *environment) tls() *tls.Config {
	on, ca, cert, key := e.flag("RETRYLEDGER_TLS"), e.file("RETRYLEDGER_TLS_CA"), e.file("RETRYLEDGER_TLS_CERT"), e.file("RETRYLEDGER_TLS_KEY")
	if (cert.Path == "") != (key.Path == "") {
		e.note(errors.New("RETRYLEDGER_TLS_CERT and RETRYLEDGER_TLS_KEY go together"))
		return nil
	}
	if !on && ca.Path == "" && cert.Path == "" {
		return nil
	}
	config, err := link.ReadTLS(ca, cert, key)
	e.note(err)
	return config
}

func (e *environment) keyRing() *keyring.Ring {
	file := e.file("RETRYLEDGER_KEY_RING")
	if file.Path == "" {
		return nil
	}
	ring, err := keyring.Read(file.Path)
	if err != nil {
		e.note(fmt.Errorf("%s: %w", file.Setting, err))
	}
	return ring
}
