package server

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
)

// certificates is the TLS settings of both ports, as their files last had them.
type certificates struct {
	certFile, keyFile, clientCAFile string

	// loaded is the files' contents behind current.
	loaded  [][]byte
	current atomic.Pointer[tls.Config]
}

// loadCertificates returns nil if the config asks for no TLS.
func loadCertificates(ctx context.Context, config Config) (*certificates, error) {
	switch {
	case config.TLSCert == "" && config.TLSKey == "" && config.TLSClientCA == "":
		return nil, nil
	case config.TLSCert == "" || config.TLSKey == "":
		return nil, errors.New("TLS needs both a certificate and its key")
	}
	c := &certificates{certFile: config.TLSCert, keyFile: config.TLSKey, clientCAFile: config.TLSClientCA}
	return c, c.reload(ctx)
}

// reload takes up changed files. If they do not fit together, as halfway
// through a rotation, the last good settings stand.
func (c *certificates) reload(context.Context) error {
	files := make([][]byte, 3)
	for i, name := range []string{c.certFile, c.keyFile, c.clientCAFile} {
		if name == "" {
			continue
		}
		var err error
		if files[i], err = os.ReadFile(name); err != nil {
			return fmt.Errorf("TLS: %w", err)
		}
	}
	if slices.EqualFunc(files, c.loaded, bytes.Equal) {
		return nil
	}
	pair, err := tls.X509KeyPair(files[0], files[1])
	if err != nil {
		return fmt.Errorf("TLS certificate %s and key %s: %w", c.certFile, c.keyFile, err)
	}
	config := &tls.Config{
		MinVersion:   tls.VersionTLS12,
		Certificates: []tls.Certificate{pair},
		NextProtos:   []string{"h2", "http/1.1"},
		// A resumed session would skip the certificates now in force.
		SessionTicketsDisabled: true,
	}
	if c.clientCAFile != "" {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		if !config.ClientCAs.AppendCertsFromPEM(files[2]) {
			return fmt.Errorf("TLS: %s holds no PEM certificate", c.clientCAFile)
		}
	}
	c.loaded = files
	c.current.Store(config)
	return nil
}

// config gives each new connection the settings in force.
func (c *certificates) config() *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.current.Load(), nil }}
}
