package postgres

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// pgx sends each setting that it does not know to the server, which refuses those that are meant for
// libpq itself. This file applies them in libpq's place, or refuses them by name.

// unsupportedSettings has each setting that we cannot apply, with the values that ask for nothing.
var unsupportedSettings = map[string][]string{
	"gssdelegation": {"0"}, "gssencmode": {"disable", "prefer"}, "gsslib": {"gssapi", "sspi"},
	"load_balance_hosts": {"disable"}, "requiressl": {"0"}, "sslcompression": {"0"},
	"oauth_client_id": nil, "oauth_client_secret": nil, "oauth_issuer": nil, "oauth_scope": nil,
	"requirepeer": nil, "scram_client_key": nil, "scram_server_key": nil,
	"sslcrl": nil, "sslcrldir": nil, "sslkeylogfile": nil,
}

var tlsVersions = map[string]uint16{"tlsv1": tls.VersionTLS10, "tlsv1.1": tls.VersionTLS11, "tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13}

// applyLibpqSettings quotes no value in its error, as some are secrets.
func applyLibpqSettings(config *pgconn.Config) error {
	params := config.RuntimeParams
	for _, name := range slices.Sorted(maps.Keys(unsupportedSettings)) {
		if value := takeSetting(config, name); value != "" && !slices.Contains(unsupportedSettings[name], value) {
			return fmt.Errorf("libpq's %s is not supported: remove it", name)
		}
	}
	if name := takeSetting(config, "fallback_application_name"); name != "" {
		params["application_name"] = cmp.Or(params["application_name"], name)
	}
	if params["client_encoding"] == "auto" {
		params["client_encoding"] = "UTF8"
	}
	dialer, err := dialerOf(config)
	config.DialFunc = dialer.DialContext
	return errors.Join(err, applyTLSVersions(config), applyHostAddr(config))
}

// takeSetting keeps a setting from the server. To libpq, one that is empty is not set.
func takeSetting(config *pgconn.Config, name string) string {
	value := config.RuntimeParams[name]
	delete(config.RuntimeParams, name)
	return value
}

// dialerOf leaves Go's keepalives as they are, where the URL does not speak of them.
func dialerOf(config *pgconn.Config) (_ *net.Dialer, err error) {
	// 0 turns a setting off or leaves it to the system, for which Go takes a negative number.
	number := func(name string) int {
		text := takeSetting(config, name)
		if text == "" {
			return 0
		}
		n, malformed := strconv.ParseUint(text, 10, 31)
		if malformed != nil {
			err = errors.Join(err, fmt.Errorf("%s must be a whole number, 0 or more", name))
		}
		return cmp.Or(int(n), -1)
	}
	dialer := &net.Dialer{Timeout: config.ConnectTimeout, KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{
		Enable:   number("keepalives") >= 0,
		Idle:     time.Duration(number("keepalives_idle")) * time.Second,
		Interval: time.Duration(number("keepalives_interval")) * time.Second,
		Count:    number("keepalives_count"),
	}}
	if millis := number("tcp_user_timeout"); millis > 0 {
		setUserTimeout(dialer, millis)
	}
	return dialer, err
}

func applyTLSVersions(config *pgconn.Config) (err error) {
	version := func(name string) uint16 {
		text := takeSetting(config, name)
		v, known := tlsVersions[strings.ToLower(text)]
		if text != "" && !known {
			err = errors.Join(err, fmt.Errorf("%s must be TLSv1, TLSv1.1, TLSv1.2 or TLSv1.3", name))
		}
		return v
	}
	lowest, highest := version("ssl_min_protocol_version"), version("ssl_max_protocol_version")
	if highest != 0 && highest < cmp.Or(lowest, tls.VersionTLS12) {
		return errors.New("ssl_max_protocol_version is below ssl_min_protocol_version, whose default is TLSv1.2")
	}
	for _, target := range append(slices.Clip(config.Fallbacks), &pgconn.FallbackConfig{TLSConfig: config.TLSConfig}) {
		if c := target.TLSConfig; c != nil {
			c.MinVersion, c.MaxVersion = cmp.Or(lowest, c.MinVersion), highest
		}
	}
	return err
}

// applyHostAddr dials an address in the host's place. The certificate and the password are still the host's.
func applyHostAddr(config *pgconn.Config) error {
	addr := takeSetting(config, "hostaddr")
	if addr == "" {
		return nil
	}
	_, malformed := netip.ParseAddr(addr)
	network, _ := pgconn.NetworkAddress(config.Host, config.Port)
	otherHost := func(f *pgconn.FallbackConfig) bool { return f.Host != config.Host }
	if malformed != nil || network != "tcp" || slices.ContainsFunc(config.Fallbacks, otherHost) {
		return errors.New("hostaddr must be one IP address, beside one host name: otherwise give the addresses as the hosts")
	}
	config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{addr}, nil }
	return nil
}
