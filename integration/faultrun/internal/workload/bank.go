package workload

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
)

// Bank is the folder in which effects happen, outside the ledger. Each is a
// symbolic link: making one is atomic, fails if the name is taken, and survives
// the death of its maker. Nothing ever changes or removes one.
type Bank string

const (
	effectFormat = "%s %d"
	// fence is the link that takes a slot before an effect can.
	fence = "fence"
)

// take puts content in a slot of an operation unless that is taken, and returns what the slot then holds.
func (b Bank) take(id, slot, content string) (string, error) {
	path := filepath.Join(string(b), id+"."+slot)
	if err := os.Symlink(content, path); !errors.Is(err, fs.ErrExist) {
		return content, err
	}
	return os.Readlink(path)
}

// apply makes an effect in a slot. It returns the charge that the slot holds, or "" if it is fenced.
func (b Bank) apply(effect history.Effect, slot string) (charge string, err error) {
	held, err := b.take(effect.ID, slot, fmt.Sprintf(effectFormat, effect.Charge, effect.Sent))
	return chargeIn(held), err
}

// fenceOff closes a slot for good. It returns the charge that came first, or "".
func (b Bank) fenceOff(id, slot string) (charge string, err error) {
	held, err := b.take(id, slot, fence)
	return chargeIn(held), err
}

func chargeIn(content string) string {
	if content == fence {
		return ""
	}
	charge, _, _ := strings.Cut(content, " ")
	return charge
}

// Effects lists all that have happened.
func (b Bank) Effects() ([]history.Effect, error) {
	links, err := os.ReadDir(string(b))
	if err != nil {
		return nil, err
	}
	var effects []history.Effect
	for _, link := range links {
		content, err := os.Readlink(filepath.Join(string(b), link.Name()))
		if err != nil {
			return nil, err
		}
		if content == fence {
			continue
		}
		var effect history.Effect
		effect.ID, _, _ = strings.Cut(link.Name(), ".")
		if _, err := fmt.Sscanf(content, effectFormat, &effect.Charge, &effect.Sent); err != nil {
			return nil, fmt.Errorf("%s: %w", link.Name(), err)
		}
		effects = append(effects, effect)
	}
	return effects, nil
}
